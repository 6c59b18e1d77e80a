"""The `similar` rung: the cached answer to an earlier question, given only where live answers have shown it safe."""
