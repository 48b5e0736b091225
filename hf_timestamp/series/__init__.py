"""Fitting and using the forecaster and the trust model, whose networks are in `modeling`."""
