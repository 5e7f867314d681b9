"""attnkit's operations as PyTorch operators, `torch.ops.attnkit.*`.

Calls go through them by themselves under torch.compile, torch.export and dispatch modes. Import the
module to name an operator, or before loading an exported program.
"""

import attnkit._torch.operators
import attnkit.compat.flash_attn
import attnkit.compat.flash_attn_3
import attnkit.distributed  # noqa: F401
from attnkit.compat._route import offer_to_pytorch

offer_to_pytorch()
