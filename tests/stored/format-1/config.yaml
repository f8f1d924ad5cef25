seed: 0
clients: 8
rounds: 3
participation: 0.3
per_round: null
policy: {name: oort, exploration: 0.9, exploration_decay: 0.98, exploration_min: 0.2, penalty: 2.0, clip: 0.95, cutoff: 0.95,
  overcommit: 1.3, exploration_window: 5, percentile: 30.0, pacer_step: 5.0, pacer_window: 20}
speeds: {name: lognormal, mu: -0.3, sigma: 0.6, min: 0.2, max: 2.0}
devices: {bandwidth: null, availability: 1, dropout: 0}
deadline: null
stragglers: {share: 0, drop: false}
eval: {every: 3, last: 1, holdout: 0}
precision: fp32
device: cpu
engine: {fast: true, chunk: null}
partition: {name: dirichlet, seed: null, alpha: 1.0, min_size: 1, balance: true}
local: {epochs: 2, steps: null, batch_size: 16, optimizer: sgd, lr: 0.05, lr_decay: 1, momentum: 0, weight_decay: 0, weight_decay_on: null,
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
