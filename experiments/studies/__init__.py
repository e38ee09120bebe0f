"""The experiments of `dinokit experiment`: one module for each, as `running` describes."""
