"""Found only if the script's directory is on `sys.path`."""
