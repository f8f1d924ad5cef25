# ByzFL on MNIST: the trimmed mean with 10 honest clients, and 1 or 4 faulty ones.
clients: 11
participation: 1
rounds: 800
# The honest clients hold all ten parts. What a faulty client learns from its copy of one is never used.
partition: {name: similarity, share: 1, parts: 10}
local: {steps: 1, batch_size: 25, lr: 0.1, weight_decay: 0.0001}
algorithm: {name: client-momentum, beta: 0.9}
# ByzFL clips gradients at 2, and an update is a gradient times the rate.
aggregator: {name: trimmed-mean, f: 1, clip: 0.2, mixing: true}
faulty: {name: ipm, epsilon: 1, last: 1}
eval: {every: 50}
tasks:
  mnist:
    data: mnist
    model: byzfl-cnn
    cost: 1
    fraction: 0.8
    normalize: {mean: 0.1307, std: 0.3081}
sweep:
  # ByzFL's sign flip sends minus the honest mean. An update points against the gradient, so its z of 1.5 is -1.5 here.
  variants:
    1-sign-flip: {faulty: {name: ipm, epsilon: 1, last: 1}}
    1-ipm: {faulty: {name: ipm, epsilon: 2, last: 1}}
    1-alie: {faulty: {name: alie, z: -1.5, last: 1}}
    4-sign-flip: {faulty: {name: ipm, epsilon: 1, last: 4}, clients: 14, aggregator.f: 4}
    4-ipm: {faulty: {name: ipm, epsilon: 2, last: 4}, clients: 14, aggregator.f: 4}
    4-alie: {faulty: {name: alie, z: -1.5, last: 4}, clients: 14, aggregator.f: 4}
  grid:
    partition.share: [1, 0]
  seeds: 3
