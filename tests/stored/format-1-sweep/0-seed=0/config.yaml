seed: 0
clients: 4
rounds: 2
participation: 0.3
per_round: 2
policy: {name: multifedavg}
speeds: {name: lognormal, mu: -0.3, sigma: 0.6, min: 0.2, max: 2.0}
devices: {bandwidth: null, availability: 1, dropout: 0}
deadline: null
stragglers: {share: 0, drop: false}
eval: {every: 2, last: 1, holdout: 0}
precision: fp32
device: cpu
engine: {fast: true, chunk: null}
partition: {name: dirichlet, seed: null, alpha: 0.5, min_size: 1, balance: true}
local: {epochs: 1, steps: null, batch_size: 64, optimizer: sgd, lr: 0.01, lr_decay: 1, momentum: 0, weight_decay: 0, weight_decay_on: null,
  prox_mu: 0}
server: {name: fedavgm, lr: 1.0, momentum: 0.9, nesterov: false, dampened: false}
tasks:
  digits:
    data: demo-digits
    model: logreg
    cost: 1.0
    test_data: null
    label_column: null
    client_column: null
    image_size: null
    fraction: 1
    normalize: null
    augment: null
    loss: cross_entropy
    targets: null
    metrics: {}
    weighting: samples
    init: null
    partition: null
    local: null
    server: null
