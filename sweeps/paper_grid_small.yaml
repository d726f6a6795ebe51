# A reduced paper_grid.yaml that runs in minutes: the smallest networks, 16 steps of 10 ms, one seed, and hybridc's
# default training configuration.
version: 3
spec: ../specs/densenet.yaml
set:
  input: {dt_ms: 10, steps: 16}
  data: {limit: 4000, augment: {shift: 0, join: 0}, split: {validation: 0.02}}
  train: {epochs: 1, batch_size: 16}
space:
  network:
    cases:
      hybrid: &families
        backbone.family: {choice: [densenet, densesep, vgg]}
      eight_intervals:
        backbone.family: densenet
        outputs.intervals_ms: [[0, 40], [40, 60], [60, 80], [80, 100], [100, 120], [120, 140], [140, 150], [150, 160]]
      twin:
        <<: *families
        neuron.model: relu
      ffann: {backbone.family: ffann}
      ffsnn: {backbone.family: ffsnn}
objectives: {accuracy: max, ops: min}
search: {sampler: grid, finalists: false}
