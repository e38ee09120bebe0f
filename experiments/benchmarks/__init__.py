"""Speed benchmarks: each module times dinokit beside a peer in one run and returns rows."""
