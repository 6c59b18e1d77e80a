"""Measure the `similar` rung on Banking77, through a real router. The model server is simulated."""
