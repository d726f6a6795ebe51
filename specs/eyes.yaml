# Regresses the pupil position at 100 Hz on 3ET+. Each subdirectory of --data must contain NAME.h5 and label.txt.
name: eyes
input: {size: [36, 48], dt_ms: 200, duration_ms: 600}
neuron: {tau_mem_ms: 400}
backbone:
  layers:
    stem: {channels: 8, stride: 2, kernel: 5, delay: 0}
head: {stacks: [{blocks: 3, channels: 16}], dropout: 0}
task: {kind: regress, outputs: 2, columns: [0, 1], rate_hz: 100, positions: true}  # the third column is "eye closed"
data:
  fit: stretch
  sensor: [480, 640]
  augment: {shift: 12, flip: true, zoom: 0.25, drop: 0.5, cutout: 0.3}
train: {epochs: 10, initial_rate: 0.08}
