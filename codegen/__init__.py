"""From a traced program to a compiled CuTe DSL kernel. Nothing here imports torch."""
