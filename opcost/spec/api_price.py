"""What an API would charge for the same requests."""

from collections.abc import Sequence
from contextlib import suppress

from pydantic_core import core_schema

from opcost.errors import InputError
from opcost.spec.fields import Spec, as_text, flag, listed, spec
from opcost.spec.model import ModelSpec
from opcost.values import Values

_HIGHEST_PRICE = 1e9
_WORDS = "three prices for a million tokens, of input, cached input and output, such as 0.5,0.1,2"


def _prices(value: object) -> list[float]:
    text = ",".join(map(str, listed(value)))
    with suppress(ValueError):
        prices = [float(part.strip().removeprefix("$")) for part in text.split(",")]
        if len(prices) == 3 and all(0 <= price <= _HIGHEST_PRICE for price in prices):
            return prices
    raise InputError(f"api_price is {text[:60]}; it must be {_WORDS}.")


_API_PRICE = Values(
    str,
    core_schema.no_info_plain_validator_function(lambda value: as_text(_prices(value))),
    _WORDS,
    parts="IN,CACHED,OUT",
)


@spec
class ApiSpec(Spec):
    TOPIC = ModelSpec.TOPIC

    api_price: str | Sequence[float] | None = flag(
        _API_PRICE, "What an API charges for a million tokens of input, cached input and output.", default=None
    )

    def api_cost_per_request(self, input_len: float, cached_len: float, output_len: float) -> float:
        """`input_len` includes the cached tokens."""
        uncached, cached, output = _prices(self.api_price)
        return ((input_len - cached_len) * uncached + cached_len * cached + output_len * output) / 1e6
