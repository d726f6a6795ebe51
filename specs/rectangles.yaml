# Moving Rectangles: classifies a displacement as left or right. The output layer receives the second frame through
# the skip connection, and the first frame through `late`.
# With --set 'backbone.edges={stem->out: {delay: 2}}' both paths have the same delay, so it receives only one frame.
version: 3
name: rectangles
input: {size: [10, 60], channels: 1, dt_ms: 1, frames: 2}
neuron: {model: relu}
backbone:
  layers:
    stem: {op: conv, from: input, channels: 4}
    late: {op: conv, channels: 4}
    out: {op: avg_pool, from: [stem, late], kernel: [5, 1]}
outputs: {per_frame: true}
head: {stacks: [], bias: false}
task: {kind: classify, classes: 2}
data: {dataset: rectangles}
train: {epochs: 4}
