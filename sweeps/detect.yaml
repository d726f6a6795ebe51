# Searches for low-cost detectors on the simulated wall; the result is specs/detect/wall.yaml. Requires no download.
version: 3
spec: ../specs/detect/wall.yaml
set: {train.epochs: 4}
space:
  backbone.layers.out.channels: {choice: [8, 16, 24]}
  head.stacks.0.channels: {choice: [16, 24, 32]}
  head.stacks.1.channels: {choice: [16, 32, 48]}
  head.stacks.1.blocks: {choice: [1, 2]}
  train.lr: {low: 3e-3, high: 2e-2, log: true}
objectives: {map: max, ops: min}
constraints: {ops: {max: 2.5e8}}  # a quarter of the lowest operation count among the paper's detectors
search: {trials: 8, startup: 5, finalists: false, test_finalists: false}
