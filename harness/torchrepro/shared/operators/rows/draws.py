"""The values that each random operator may give. `judge/draws.py` holds a draw to them."""

from torchrepro.shared.operators.traits import Traits

ROWS = [
    ("rand{,_like}", Traits(support="unit")),
    ("uniform", Traits(support="interval")),
    ("randn{,_like} normal{,_functional}", Traits(support="normal")),
    ("randint{,_like} random", Traits(support="integers")),
    ("randperm", Traits(support="permutation")),
    ("bernoulli", Traits(support="coin")),
    ("multinomial", Traits(support="categories")),
    ("native_dropout", Traits(support="dropout")),
    ("exponential log_normal _standard_gamma _sample_dirichlet", Traits(support="positive")),
    ("poisson geometric binomial", Traits(support="counts")),
    ("cauchy", Traits(support="numbers")),
    ("rrelu_with_noise", Traits(support="slopes")),
]
