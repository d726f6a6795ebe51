# A layer-by-layer network with skip connections, delays, a recurrent layer, two output intervals and a custom head.
# docs/spec.md lists every field; `hybridc compile specs/custom.yaml --out build` draws it.
version: 3
name: custom
input: {size: [34, 34], dt_ms: 1, duration_ms: 100}  # size is [height, width]

neuron:  # the default for every layer; a layer can override it
  tau_mem_ms: 20
  learn: [threshold, tau_mem]
  surrogate: {kind: triangle, width: 0.5}

backbone:
  layers:  # the default edge delay is one step; the last layer is the output
    stem: {op: conv, from: input, channels: 8, kernel: 5, stride: 2}
    motion:  # concatenates the stem's output at delays 1 and 4 along the channels
      op: conv
      from: [stem, {layer: stem, delay: 4}]
      channels: 16
    memory:  # recurrent: adds its spikes, delayed by two steps, to its input
      op: depthwise
      from: [motion, {layer: memory, delay: 2}]
      merge: add
      neuron: {tau_mem_ms: 50}
    out:
      op: pool  # a learned 2x2 pooling layer, followed by spiking neurons
      from: [{layer: stem, delay: 3}, motion, memory]

outputs:
  intervals_ms: [[0, 60], [40, 100]]  # output spikes are counted over each interval; intervals may overlap

head:
  dropout: 0.1
  stacks:
    - {blocks: 1, pool: false, channels: 32}  # processes each interval separately, with shared weights
    - window: 2  # receives the sum of the first stack's last two outputs
      layers:  # `from` defaults to the preceding layer
        norm: {op: norm}
        conv: {op: conv, channels: 32}
        residual: {op: relu, from: [input, conv], merge: add}  # `input` is this stack's input
        shrink: {op: max_pool}
        wide: {op: conv, channels: 64}
        wide_norm: {op: norm}
        wide_relu: {op: relu}
        mean: {op: global_avg_pool}
        drop: {op: dropout}  # a linear classifier follows the last stack

task: {kind: classify, classes: 10}
data: {dataset: nmnist, augment: {shift: 2, join: 0.5}}
train: {epochs: 20}
