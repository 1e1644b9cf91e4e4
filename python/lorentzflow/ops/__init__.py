"""The ops on points, which ``lorentzflow`` exports, and what PyTorch's tools know of them."""
