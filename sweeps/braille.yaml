# The sweep that produced specs/braille.yaml. Pass the dataset with --data.
version: 3
spec: ../specs/braille.yaml
set: {data.split.validation: 0.25}  # the dataset is small, so a fraction of 0.1 would make the ranking noisy
space:
  neuron.model: {choice: [lif, alif]}
  train.initial_rate: {choice: [0.05, 0.2]}
  data.augment.drop: {choice: [0.1, 0.4]}
objectives: {accuracy: max}
search: {sampler: grid, finalists: false, test_finalists: false}
