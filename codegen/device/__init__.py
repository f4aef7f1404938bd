"""Device code that every kernel family shares. Importing a module here imports the CuTe DSL."""
