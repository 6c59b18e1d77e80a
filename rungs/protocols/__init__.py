"""What model servers speak. Nothing here does any I/O."""
