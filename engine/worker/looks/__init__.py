"""Looking into a host: its arrays, memory, loops, traces and files. Nothing here launches, or starts JAX."""
