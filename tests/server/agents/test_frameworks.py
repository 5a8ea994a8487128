"""Agent frameworks run a tool, and meet an overflow, on each protocol that they speak. Each skips unless installed."""

import asyncio
import importlib
import json

import pytest

from tests.server.agents.checkpoint import CONTEXT, serving_script
from tests.server.agents.play_engine import call

pytestmark = pytest.mark.slow

PROTOCOLS = ("chat", "responses", "messages")
TASK, ANSWER = "Is it warm in Oslo?", "No, it is cold."
TOO_LONG = "7" * CONTEXT
OFFLINE = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


def weather(city: str) -> str:
    """Today's weather."""
    return f"{city} has 3 degrees."


@pytest.fixture(scope="module")
def server():
    with serving_script(
        "<think>Ask.</think>" + call("weather", city="Oslo"),
        ("Oslo has 3 degrees.", ANSWER),
        ("About the sky.", call("sky__weather", city="Rome")),
        ("Rome has 3 degrees.", call("shout", input="brr\nbah")),
        ("BRR\nBAH", ANSWER),
    ) as server:
        yield server


@pytest.fixture
def meet(request, monkeypatch):
    """Imports a framework, and gives it with the server's URL."""

    def meet(module):
        for name, value in OFFLINE.items():
            monkeypatch.setenv(name, value)
        framework = pytest.importorskip(module)
        return framework, request.getfixturevalue("server").url

    return meet


def agents_model(agents, url, protocol):
    client = importlib.import_module("openai").AsyncOpenAI(base_url=f"{url}/v1", api_key="none")
    return (agents.OpenAIChatCompletionsModel if protocol == "chat" else agents.OpenAIResponsesModel)("m", client)


@pytest.mark.parametrize("protocol", PROTOCOLS[:2])
def test_openai_agents_sdk(meet, protocol):
    agents, url = meet("agents")
    agent = agents.Agent("a", model=agents_model(agents, url, protocol), tools=[agents.function_tool(weather)])

    async def work():
        assert (await agents.Runner.run(agent, TASK)).final_output == ANSWER
        streamed = agents.Runner.run_streamed(agent, TASK)
        assert [event async for event in streamed.stream_events()] and streamed.final_output == ANSWER
        history = [{"role": "user", "content": text} for text in (TOO_LONG, TASK)]
        with pytest.raises(Exception, match="context_length_exceeded"):
            await agents.Runner.run(agent, history)
        if protocol == "responses":
            agent.model_settings = agents.ModelSettings(truncation="auto")
            assert (await agents.Runner.run(agent, history)).final_output == ANSWER

    asyncio.run(work())


def test_openai_agents_sdk_with_stored_responses_and_every_kind_of_tool(meet):
    agents, url = meet("agents")
    deferred = agents.function_tool(weather, defer_loading=True)
    tools = [
        *agents.tool_namespace(name="sky", description="About the sky.", tools=[deferred]),
        agents.CustomTool("shout", "Say it loudly.", lambda context, text: text.upper()),
        *(agents.ToolSearchTool(), agents.WebSearchTool()),
    ]
    agent = agents.Agent("a", model=agents_model(agents, url, "responses"), tools=tools)
    assert asyncio.run(agents.Runner.run(agent, TASK, auto_previous_response_id=True)).final_output == ANSWER


def pydantic_model(url, protocol):
    maker, base_url = ("anthropic", url) if protocol == "messages" else ("openai", f"{url}/v1")
    name = {"chat": "OpenAIChatModel", "responses": "OpenAIResponsesModel", "messages": "AnthropicModel"}[protocol]
    models, providers = (importlib.import_module(f"pydantic_ai.{part}.{maker}") for part in ("models", "providers"))
    provider = providers.AnthropicProvider if protocol == "messages" else providers.OpenAIProvider
    return getattr(models, name)("m", provider=provider(base_url=base_url, api_key="none"))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_pydantic_ai(meet, protocol):
    pydantic_ai, url = meet("pydantic_ai")
    agent = pydantic_ai.Agent(pydantic_model(url, protocol), tools=[weather])

    async def work():
        assert (await agent.run(TASK)).output == ANSWER
        with pytest.raises(pydantic_ai.exceptions.ModelContextWindowExceededError):
            await agent.run(TOO_LONG)
        async with agent.run_stream(TASK) as streamed:
            assert await streamed.get_output() == ANSWER

    asyncio.run(work())


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("streaming", [False, True])
def test_langchain(meet, protocol, streaming):
    langchain, url = meet("langchain.agents")
    options = {"model": "m", "api_key": "none", "streaming": streaming}
    if protocol == "messages":
        model = pytest.importorskip("langchain_anthropic").ChatAnthropic(base_url=url, **options)
    else:
        options["use_responses_api"] = protocol == "responses"
        model = pytest.importorskip("langchain_openai").ChatOpenAI(base_url=f"{url}/v1", **options)
    overflow = importlib.import_module("langchain_core.exceptions").ContextOverflowError

    @importlib.import_module("langchain.agents.middleware").wrap_model_call
    def forget_the_oldest(request, handler):
        try:
            return handler(request)
        except overflow:
            return handler(request.override(messages=request.messages[1:]))

    agent = langchain.create_agent(model, [weather], middleware=[forget_the_oldest])
    history = [("user", TOO_LONG), ("assistant", "Noted."), ("user", TASK)]
    assert agent.invoke({"messages": history})["messages"][-1].text == ANSWER


@pytest.mark.parametrize("model", ["hosted_vllm/m", "openai/m", "openai/responses/m", "anthropic/m"])
@pytest.mark.parametrize("stream", [False, True])
def test_litellm(meet, model, stream):
    litellm, url = meet("litellm")
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    options = {"model": model, "api_key": "none", "api_base": url if "anthropic" in model else f"{url}/v1"}
    options["tools"] = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]

    def ask(messages):
        answer = litellm.completion(messages=messages, stream=stream, **options)
        return (litellm.stream_chunk_builder(list(answer)) if stream else answer).choices[0].message

    with pytest.raises(litellm.ContextWindowExceededError):
        ask([{"role": "user", "content": TOO_LONG}])
    messages = [{"role": "user", "content": TASK}]
    (made,) = (first := ask(messages)).tool_calls
    result = {"role": "tool", "tool_call_id": made.id, "content": weather(**json.loads(made.function.arguments))}
    assert ask([*messages, first, result]).content == ANSWER
