"""A seeded run of random faults against a real router, in which every answer can be proved right or wrong."""
