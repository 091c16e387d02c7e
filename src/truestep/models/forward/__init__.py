"""The ways to run a transformers model on a batch, and the start-up checks that choose among them."""
