"""Judging a model by the calls that a dump holds: encoders, encoder-decoders, images and audio."""
