# The baselines that Table 2 and Figure 8 add. APFL's and FedProx's values are the defaults of the authors' script.
# The paper's L2GD samples a tenth of the clients, but the rule needs them all.
algorithms:
  - {algorithm: {class_path: L2SGD, init_args: {lam: 1.0, p: 0.9}}, trainer: {participation: 1.0}}
  - APFL: {alpha: 0.75, adaptive: false, epochs: 5}
  - FedProx: {mu: 0.1}
  - FedAvg: {epochs: 5}
