from canonrep.codec.policy import Policy
from canonrep.codec.provenance import Encoded
from canonrep.codec.seam import Fault

def encode(
    value: object, limit: int, policy: Policy, rfc8785: bool, max_depth: int, redacts: bool, /
) -> Encoded: ...
def scan(data: bytes, rfc8785: bool, full: bool, /) -> Fault | bool: ...
