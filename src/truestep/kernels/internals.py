"""torch's private operators, for what its public functions cannot do."""

from typing import Any

import torch
import torch.distributed

# Their public wrapper gives no log-sum-exp, and autograd does not run inside an operator.
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
softmax_backward = torch._softmax_backward_data
process_group: Any = torch.distributed.distributed_c10d._resolve_process_group  # by its name
flash_attention = torch.ops.aten._flash_attention_forward  # the kernel behind `varlen_attn`, with dropout too
