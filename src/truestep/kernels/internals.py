"""torch's private operators, for what its public functions cannot do."""

import torch

# Their public wrapper gives no log-sum-exp, and autograd does not run inside an operator.
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
softmax_backward = torch._softmax_backward_data
flash_attention = torch.ops.aten._flash_attention_forward  # the kernel behind `varlen_attn`, with dropout too
