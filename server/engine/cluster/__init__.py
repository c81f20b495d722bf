"""One model over several machines: launching ranks, leading them and following."""
