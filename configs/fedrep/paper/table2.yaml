# The baselines that Table 2 and Figure 8 add. APFL's and FedProx's values are the defaults of the authors' script.
# The paper's L2GD samples a tenth of the clients, but the rule needs them all. It and APFL take plain steps.
algorithms:
  - {algorithm: {class_path: L2SGD, init_args: {lam: 1.0, p: 0.9}}, trainer: {participation: 1.0},
     optimizer: &plain {init_args: {momentum: 0}}}
  - {algorithm: {class_path: APFL, init_args: {alpha: 0.75, adaptive: false, epochs: 5}}, optimizer: *plain}
  - FedProx: {mu: 0.1}
  - FedAvg: {epochs: 5}
