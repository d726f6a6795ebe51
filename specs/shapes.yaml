# A small DenseNet on the built-in dataset of shapes moving across a simulated camera. Requires no download.
version: 3
name: shapes
input: {size: [32, 32], dt_ms: 2, steps: 30}
backbone: {family: densenet, growth: 4, blocks: 2, layers_per_block: 2}
task: {kind: classify, classes: 4}
data:
  dataset: shapes
  augment: {shift: 2, flip: true, join: 0.5}
train: {epochs: 8}
