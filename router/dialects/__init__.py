"""The APIs that clients speak, turned into what servers speak and back. Nothing here does any I/O."""
