"""Measures what each finding in the folder `results` does to one step of train_selu.py."""

from train_selu import loss_and_gradients, model, optimizer

import checker

checker.impact(loss_and_gradients, model, "results", optimizer=optimizer)
