# The N-MNIST study of Kugele et al. 2021: three families at two widths, two depths and one or eight output
# intervals, each as a hybrid and as its ANN equivalent, plus the two feed-forward baselines. The 50 networks train
# as in the paper: six seeds of 100 epochs each. --dry-run estimates the time; paper_grid_small.yaml takes minutes.
version: 3
spec: ../specs/densenet.yaml
set:
  data.augment: {}
  train:
    epochs: 100
    optimizer: adam
    lr: 0.01
    weight_decay: 0.001
    spiking_weight_decay: 0.001
    schedule: {kind: steps, at: [0.2, 0.8, 0.9], factor: 0.2}
space:
  network:
    cases:
      hybrid: &grid
        backbone.family: {choice: [densenet, densesep, vgg]}
        backbone.growth: {choice: [8, 16]}
        backbone.layers_per_block: {choice: [2, 3]}
        intervals:
          cases:
            one: {outputs.count: 1}
            eight:
              outputs.intervals_ms:
                [[6, 24], [24, 42], [42, 60], [60, 78], [78, 96], [96, 114], [114, 132], [132, 150]]
      twin:
        <<: *grid
        neuron.model: relu
      ffann: {backbone.family: ffann}
      ffsnn: {backbone.family: ffsnn}
objectives: {accuracy: max, ops: min}
search: {sampler: grid, repeats: 6, finalists: false}
