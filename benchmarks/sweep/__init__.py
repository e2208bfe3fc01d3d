"""A seeded sweep over shapes, sharing, activations, dtypes, threads and interfaces."""
