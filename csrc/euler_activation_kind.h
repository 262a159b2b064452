// Identifies the activation of a layer in the kernels that run several layers.
#pragma once

// The order is that of the list of activations in backends/cpp/narrow_mlp.py.
enum ActivationKind { IDENTITY, GELU, RELU, SILU, TANH };
