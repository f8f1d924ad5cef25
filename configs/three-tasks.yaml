# Three tasks of unequal cost and size, to try the policies beyond the fairness paper's scenario.
extends: demo
rounds: 80
per_round: 12
partition: {name: dirichlet, alpha: 0.3}
eval: {every: 40, last: 5}
tasks:
  fashion: {cost: 3}
  mnist: {data: mnist, model: mlp, cost: 8, fraction: 0.1}
sweep:
  variants:
    reliable: {clients: 40}
    unreliable: {devices.availability: 0.4, devices.dropout: 0.2}
    many-clients: {clients: 140}
  grid:
    policy: [multifedavg, oort, fedbalancer, proportional]
  seeds: 5
