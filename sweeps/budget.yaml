# Searches for the most accurate network whose backbone outputs at most 20,000 spikes per second, on simulated shapes.
version: 3
spec: ../specs/shapes.yaml
set: {train.budget.bandwidth: 0.02}  # in millions of events per second; the target during training
space:
  backbone.growth: {low: 2, high: 6, step: 2}
  train.lr: {low: 3e-3, high: 3e-2, log: true}
  train.initial_rate: {low: 0.005, high: 0.03, log: true}
objectives: {accuracy: max}
constraints: {bandwidth: {max: 0.02}}  # a trial that exceeds this limit is never selected
search:
  trials: 8
  startup: 5
  stages:
    - {set: {train.epochs: 2}, keep: 0.25}
  finalists: {count: 1, seeds: 2}
