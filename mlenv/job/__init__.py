"""The running job: stalls, stopping together, and values across ranks. See docs/architecture.md."""
