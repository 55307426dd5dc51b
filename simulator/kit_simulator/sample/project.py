"""The files, tasks and spec of the demo's sample project, a small shop."""

from dataclasses import dataclass, field

FILES = {
    "README.md": "# Shop\n\nA shopping cart. Prices are whole cents.\n\nRun the tests with `python3 -m unittest`.\n",
    "AGENTS.md": "Money is whole cents, never a float. Every change comes with a test under tests/.\n",
    ".gitignore": "__pycache__/\n",
    ".slopkit/config.ts": 'export default {\n  test: "python3 -m unittest",\n};\n',
    "shop/__init__.py": "",
    "shop/cart.py": 'def total(prices):\n    """The sum of a cart, in cents."""\n    return sum(prices)\n',
    "tests/__init__.py": "",
    "tests/test_cart.py": """import unittest

from shop.cart import total


class CartTest(unittest.TestCase):
    def test_total(self):
        self.assertEqual(total([250, 100]), 350)
""",
}


@dataclass(frozen=True)
class Task:
    """A change to one module, with a test for each acceptance criterion."""

    title: str
    summary: str
    module: str
    code: str
    tests: dict[str, tuple[str, str]]  # maps an acceptance criterion to its test's name and body
    flawed_code: str | None = None  # a first version that fails the last criterion
    blocked_by: str | None = None
    finding: dict[str, str | int] = field(default_factory=dict)

    @property
    def description(self) -> str:
        return "\n".join([self.summary, "", "## Acceptance criteria", "", *(f"- {text}" for text in self.tests)])

    @property
    def path(self) -> str:
        return f"shop/{self.module}.py"

    @property
    def test_path(self) -> str:
        return f"tests/test_{self.module}.py"

    def render_test_module(self, test_count: int) -> str:
        """Return the source of a test module with the first `test_count` tests."""
        cases = (f"    def {name}(self):\n        {body}\n" for name, body in list(self.tests.values())[:test_count])
        header = f"import unittest\n\nfrom shop import {self.module}\n\n\nclass Test(unittest.TestCase):\n"
        return header + "\n".join(cases)


FIRST_TASK = Task(
    title="Add percentage discounts",
    summary="Customers should be able to get a percentage off an amount.",
    module="discount",
    flawed_code="def apply(cents, percent):\n    return cents - cents * percent // 100\n",
    code="""def apply(cents, percent):
    if not 0 <= percent <= 100:
        raise ValueError(f"a discount is between 0 and 100 percent, not {percent}")
    return cents - cents * percent // 100
""",
    tests={
        "10% off 1000 cents is 900 cents": ("test_ten_percent", "self.assertEqual(discount.apply(1000, 10), 900)"),
        "A discount over 100% is refused": (
            "test_too_much",
            "self.assertRaises(ValueError, discount.apply, 1000, 150)",
        ),
    },
    finding={
        "title": "A discount over 100% makes the price negative",
        "body": "`apply(1000, 150)` returns -500, so the shop would pay the customer. Refuse it, and test that.",
        "line": 2,
    },
)

SPEC_PATH = ".slopkit/specs/checkout/SPEC.md"
SPEC = """# Checkout

A customer sees what they will pay, with tax and shipping, and gets a readable receipt.
"""

EPICS = {
    ("pricing", "Price an order"): [
        Task(
            "Add sales tax",
            "Tax is 20%, rounded down.",
            "tax",
            "def on(cents):\n    return cents * 20 // 100\n",
            {"The tax on 1000 cents is 200": ("test_rate", "self.assertEqual(tax.on(1000), 200)")},
        ),
        Task(
            "Add shipping",
            "Shipping is 500 cents, and free from 5000.",
            "shipping",
            "def cost(cents):\n    return 0 if cents >= 5000 else 500\n",
            {"Shipping is free from 5000 cents": ("test_free", "self.assertEqual(shipping.cost(5000), 0)")},
        ),
    ],
    ("receipts", "Give a receipt"): [
        Task(
            "Format money",
            "Cents are shown as dollars.",
            "money",
            'def show(cents):\n    return f"${cents // 100}.{cents % 100:02}"\n',
            {"1205 cents read $12.05": ("test_show", 'self.assertEqual(money.show(1205), "$12.05")')},
        ),
        Task(
            "Print the total on a receipt",
            "A receipt ends with the cart's total, shown as money.",
            "receipt",
            "from shop import cart, money\n\n\n"
            'def text(prices):\n    return f"Total: {money.show(cart.total(prices))}"\n',
            {"A receipt shows the total": ("test_total", 'self.assertEqual(receipt.text([250, 100]), "Total: $3.50")')},
            blocked_by="money",
        ),
    ],
}

TASKS = [FIRST_TASK, *(task for tasks in EPICS.values() for task in tasks)]
