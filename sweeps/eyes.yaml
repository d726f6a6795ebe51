# The sweep that produced specs/eyes.yaml. Pass the dataset with --data.
version: 3
spec: ../specs/eyes.yaml
set: {data.split.folds: 4, train.epochs: 4}
space:
  input.size: {choice: [[24, 32], [36, 48]]}
  train.lr: {choice: [0.01, 0.02]}
  data.augment.drop: {choice: [0, 0.5]}
objectives: {mae: min}
search: {sampler: grid, finalists: false, test_finalists: false}
