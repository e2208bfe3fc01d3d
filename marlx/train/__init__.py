"""Training recipes, which `recipes` lists, and the command line (`cli`).

Nothing is imported here: `marlx info` must work without torchrl or the `train` extra.
"""
