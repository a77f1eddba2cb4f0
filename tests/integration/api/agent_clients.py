"""Runs LangChain and pydantic-ai in their own environment, and prints what they made of the replies."""

import json
import sys
from typing import Literal

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

url = f"{sys.argv[1]}/v1"
QUESTION = "What is the weather in Oslo?"
asked = []


def get_weather(city: str) -> str:
    """Returns the weather in a city."""
    asked.append(city)
    return "It is snowing, at -17 degrees."


class Capital(BaseModel):
    """A country's capital."""

    city: str
    continent: Literal["Europe", "Asia", "Africa"]


def langchain():
    model, weather = (
        ChatOpenAI(base_url=url, api_key="none", model="any", temperature=0, max_tokens=60),
        tool(get_weather),
    )
    question = HumanMessage(QUESTION)
    free = model.bind_tools([weather]).invoke([question])
    first, *rest = model.bind_tools([weather], tool_choice="any").stream([question])
    forced = sum(rest, first)
    answer = model.bind_tools([weather]).invoke([question, forced, *map(weather.invoke, forced.tool_calls)])
    capital = model.with_structured_output(Capital, method="function_calling").invoke(
        "What is the capital of France?"
    )
    return {
        "free": [free.content, free.tool_calls, free.invalid_tool_calls],
        "forced": [[call["name"], call["args"]] for call in forced.tool_calls],
        "answer": [answer.content, answer.tool_calls],
        "capital": capital.model_dump(),
    }


def pydantic_ai():
    model = OpenAIChatModel("any", provider=OpenAIProvider(base_url=url, api_key="none"))
    settings = {"temperature": 0, "max_tokens": 60}
    asked.clear()

    def calling_first(context):
        return settings | {"tool_choice": "required" if context.run_step == 1 else "auto"}

    free = Agent(model, tools=[get_weather], model_settings=settings).run_sync(QUESTION).output
    answer = Agent(model, tools=[get_weather], model_settings=calling_first).run_sync(QUESTION).output
    capital = (
        Agent(model, output_type=Capital, model_settings=settings)
        .run_sync("What is the capital of France?")
        .output
    )
    return {"free": free, "asked": asked, "answer": answer, "capital": capital.model_dump()}


print(json.dumps({"langchain": langchain(), "pydantic-ai": pydantic_ai()}))
