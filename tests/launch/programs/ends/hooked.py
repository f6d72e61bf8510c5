"""A file in the globals of a module that a preloaded one keeps alive."""

import holder

holder.keep_open("hooked.txt")
