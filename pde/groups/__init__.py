"""Problems whose mesh is spread over a group of ranks, for `ranks_per_sample`."""
