"""Twenty schemas as applications have them, written by Pydantic, and the judge of what fits one."""

import datetime
import enum
import ipaddress
import json
import uuid
from typing import Annotated, Literal

from jsonschema import Draft202012Validator
from pydantic import BaseModel, ConfigDict, Field, HttpUrl, TypeAdapter

Word = Annotated[str, Field(min_length=1, max_length=12)]
Line = Annotated[str, Field(max_length=30)]
Share = Annotated[float, Field(ge=0, le=1)]


def few(item, least=0, most=3):
    return Annotated[list[item], Field(min_length=least, max_length=most)]


class Person(BaseModel):
    name: str = Field(description="In full")
    age: int = Field(ge=0, le=120)
    nickname: Word | None = None


class Address(BaseModel):
    model_config = ConfigDict(extra="forbid")
    street: Line
    postcode: str = Field(pattern=r"^\d{5}(-\d{4})?$")
    country: Literal["DE", "FR", "España", "日本"]


class Customer(BaseModel):
    id: uuid.UUID
    email: Line = Field(json_schema_extra={"format": "email"})
    home: Address
    work: Address | None


class Mood(enum.StrEnum):
    GOOD = "positive"
    BAD = "negative"
    MIXED = 'so-so, "mixed"'


class Sentiment(BaseModel):
    label: Mood
    confidence: Share


class OrderLine(BaseModel):
    sku: str = Field(pattern=r"^[A-Z]{3}-[0-9]{2,4}$")
    quantity: int = Field(gt=0, le=1000, multiple_of=5)
    price: float = Field(gt=0, lt=9999.99)


class Invoice(BaseModel):
    issued: datetime.date
    lines: few(OrderLine, 1)
    paid: bool = False


class Meeting(BaseModel):
    title: Line
    start: datetime.datetime
    length: datetime.timedelta
    guests: few(Word)


class Tree(BaseModel):
    value: int
    children: few("Tree", most=2) = []


class Number(BaseModel):
    kind: Literal["number"] = "number"
    value: float


class Negation(BaseModel):
    kind: Literal["negation"] = "negation"
    operand: Annotated["Number | Negation", Field(discriminator="kind")]


class Cat(BaseModel):
    pet: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    pet: Literal["dog"]
    tricks: few(Word)


class Household(BaseModel):
    pets: few(Annotated[Cat | Dog, Field(discriminator="pet")], 1)


class Place(BaseModel):
    name: Word
    position: tuple[Annotated[float, Field(ge=-90, le=90)], Annotated[float, Field(ge=-180, le=180)]]


class Scores(BaseModel):
    by_mood: dict[Mood, Share]
    by_code: Annotated[dict[Annotated[str, Field(pattern="^[a-z]{2}$")], int], Field(max_length=3)]


class Step(BaseModel):
    explanation: Line
    output: Word | float | None


class Solution(BaseModel):
    steps: few(Step, 1)
    final_answer: Line


class Priority(enum.IntEnum):
    LOW = -1
    HIGH = 1
    URGENT = 10


class Ticket(BaseModel):
    priority: Priority = Priority.LOW
    tags: few(Literal["bug", "build", "bugfix"]) = []
    assignee: Person | None = None


class Host(BaseModel):
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int = Field(ge=1024, le=65535)
    documentation: HttpUrl


class Entity(BaseModel):
    text: Word
    span: tuple[Annotated[int, Field(ge=0)], Annotated[int, Field(ge=0)]]
    kind: Literal["person", "place"] = Field(alias="@type")


class Account(BaseModel):
    handle: str = Field(pattern=r"^[a-z][a-z0-9_]*$", min_length=3, max_length=16)
    phone: str | None = Field(None, pattern=r"^\+?[0-9 ]{7,15}$")
    settings: Annotated[dict[Word, bool | int], Field(max_length=2)]


class Refusal(BaseModel):
    error: Line
    retry_at: datetime.time | None = None


TYPES = {
    "person": Person,
    "address": Address,
    "customer": Customer,
    "sentiment": Sentiment,
    "invoice": Invoice,
    "meeting": Meeting,
    "tree": Tree,
    "negation": Negation,
    "household": Household,
    "place": Place,
    "scores": Scores,
    "solution": Solution,
    "ticket": Ticket,
    "host": Host,
    "entities": few(Entity, 1),
    "account": Account,
    "outcome": Sentiment | Refusal,
    "matrix": few(few(Annotated[int, Field(gt=-10, lt=10)], 2, 2), 2, 2),
    "mood": Mood,
    "rating": Annotated[float, Field(ge=1, le=5, multiple_of=0.5)],
}
SCHEMAS = {name: TypeAdapter(annotation).json_schema() for name, annotation in TYPES.items()}

# For the tiny models, whose token N is the byte N: it makes their noise close what it opens.
CLOSING_BIAS = {ord(character): 4 for character in '"]}@'} | {ord(","): 3, ord("."): 3, ord("\n"): -4}


def _not_json(word):
    raise ValueError(f"{word} is not JSON")


def validate(text, schema):
    """Raises unless the text is JSON that fits the schema, formats included."""
    value = json.loads(text, parse_constant=_not_json)
    Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(value)
    return value
