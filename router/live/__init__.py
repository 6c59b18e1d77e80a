"""The running parts that the ladder file calls for."""
