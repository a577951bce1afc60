"""Random generators, distributed processes, threads, devices, atomic writes and progress bars."""
