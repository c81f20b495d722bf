"""The form that an answer must take, in OpenAI's words and in those of vLLM, SGLang and llama.cpp."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from mlx_fill.server.api.http.body import parse_json
from mlx_fill.server.api.http.limits import at_most
from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.shared.fields import Body, Many, UnsupportedIfSet
from mlx_fill.server.api.shared.functions import BoundedSchema
from mlx_fill.server.values.conversation import AnswerGrammar, AnswerSchema, RequestError

AnswerForm = AnswerSchema | AnswerGrammar


def _parsed(schema: Any) -> Any:
    try:
        return parse_json(schema.encode()) if isinstance(schema, str) else schema
    except ValueError as error:
        raise ValueError(f"must be a schema, or a string that holds one as JSON ({error})") from None


SchemaOrText = Annotated[BoundedSchema, BeforeValidator(_parsed, json_schema_input_type=str | Json)]
GrammarText = Annotated[str, at_most("schema_bytes")]
Choices = Annotated[Many[GrammarText], at_most("answer_choices")]


class AnswerFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    name: str = "answer"
    description: str = ""
    schema_: BoundedSchema | None = Field(None, alias="schema")
    strict: bool = False

    def answer(self) -> AnswerSchema | None:
        if self.type == "text":
            return None
        if self.schema_ is not None:
            # A schema in JSON mode is llama.cpp's, which always enforces it strictly.
            return AnswerSchema(self.schema_, self.strict or self.type == "json_object", self.description)
        if self.type == "json_schema":
            raise RequestError("A format of type json_schema needs a schema.", "response_format")
        return AnswerSchema({"type": "object"}, description=self.description)


class ResponseFormat(AnswerFormat):
    json_schema: AnswerFormat | None = None

    def answer(self) -> AnswerSchema | None:
        return self.json_schema.answer() if self.type != "text" and self.json_schema else super().answer()


class StructuredOutputs(Body):
    json_: SchemaOrText | None = Field(None, alias="json")
    json_object: bool = False
    regex: GrammarText = ""
    choice: Choices = ()
    grammar: GrammarText = ""
    structural_tag: UnsupportedIfSet = None
    whitespace_pattern: UnsupportedIfSet = None
    disable_any_whitespace: UnsupportedIfSet = None
    disable_additional_properties: UnsupportedIfSet = None


class Constrained(Body):
    """What every dialect may say about the form of the answer."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: SchemaOrText | None = None
    guided_regex: GrammarText = ""
    guided_choice: Choices = ()
    guided_grammar: GrammarText = ""
    json_schema: SchemaOrText | None = None
    regex: GrammarText = ""
    grammar: GrammarText = ""
    ebnf: GrammarText = ""
    guided_whitespace_pattern: UnsupportedIfSet = None
    structural_tag: UnsupportedIfSet = None
    grammar_lazy: UnsupportedIfSet = None
    allowed_token_ids: UnsupportedIfSet = None
    bad_words: UnsupportedIfSet = None

    def answer_form(
        self, own: AnswerSchema | None = None
    ) -> tuple[AnswerSchema | None, AnswerGrammar | None]:
        """`Conversation.answer` and `.grammar`. `own` is what a field of the dialect's own asks for."""
        standard = own or (self.response_format.answer() if self.response_format else None)
        forms = list(self._other_forms())
        # Clients that add a schema in another server's words often leave JSON mode on beside it.
        json_mode = standard == AnswerSchema({"type": "object"})
        if standard and not (json_mode and forms and isinstance(forms[0], AnswerSchema)):
            forms.insert(0, standard)
        if len(forms) > 1:
            first, second = forms[0].param, forms[1].param
            raise RequestError(f"{second}: an answer takes one form, and {first} gives it another.", second)
        form = forms[0] if forms else None
        return (None, form) if isinstance(form, AnswerGrammar) else (form, None)

    def _other_forms(self) -> Iterator[AnswerForm]:
        nested = self.structured_outputs
        for param, schema in (
            ("structured_outputs.json", nested.json_),
            ("structured_outputs.json_object", {"type": "object"} if nested.json_object else None),
            ("guided_json", self.guided_json),
            ("json_schema", self.json_schema),
        ):
            if schema is not None:
                yield AnswerSchema(schema, strict=True, param=param)
        for param, text in (
            ("structured_outputs.regex", nested.regex),
            ("structured_outputs.grammar", nested.grammar),
            ("guided_regex", self.guided_regex),
            ("guided_grammar", self.guided_grammar),
            ("regex", self.regex),
            ("grammar", self.grammar),
            ("ebnf", self.ebnf),
        ):
            if text:
                yield AnswerGrammar("regex" if param.endswith("regex") else "grammar", (text,), param)
        for param, choices in (
            ("structured_outputs.choice", nested.choice),
            ("guided_choice", self.guided_choice),
        ):
            if choices:
                yield AnswerGrammar("choice", choices, param)
