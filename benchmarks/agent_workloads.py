"""What agents ask of a model, in English and Chinese. The texts are model-written, and the records are made up.

A workload is a generator of (messages, options), which is sent each reply.
"""

import json
import random

WORDS = {
    "English": {
        "role": "You are the support agent of a shop. Use a tool for every request. These are the open orders:",
        "items": ["desk lamp", "kettle", "rain jacket", "keyboard", "bicycle pump", "notebook", "wool blanket"],
        "cities": ["Leeds", "Austin", "Perth", "Dublin", "Ottawa", "Bristol"],
        "asks": [
            "Where is order {order_id}? Track it for me.",
            "Please refund order {order_id}, because the {item} arrived broken.",
            "Send order {order_id} to {city} instead.",
        ],
        "edit": "Rename `{old}` to `{new}` in this code. Reply with the whole code, changing nothing else.",
        "comments": ["Count each item over all orders.", "Orders at or above the limit ship free.", "Dearest first."],
        "extract": "Extract the order from this note as JSON.",
        "note": "Order {order_id} was placed on Monday: {quantity} x {item}, for {price} in all, to be sent to {city}.",
        "chats": [
            *("Why is the sky blue?", "Tell me a story about a lighthouse.", "How should I prepare for an interview?"),
            *("What caused the French Revolution?", "Explain inflation simply.", "What makes a good friend?"),
            *("Describe a walk through a forest in autumn.", "Should I learn the piano or the guitar?"),
        ],
    },
    "Chinese": {
        "role": "你是一家商店的客服。每个请求都要调用工具。以下是未完成的订单：",
        "items": ["台灯", "水壶", "雨衣", "键盘", "打气筒", "笔记本", "毛毯"],
        "cities": ["北京", "上海", "成都", "杭州", "西安", "广州"],
        "asks": [
            "订单 {order_id} 到哪里了？请帮我查询。",
            "{item}坏了，请给订单 {order_id} 退款。",
            "请把订单 {order_id} 改寄到{city}。",
        ],
        "edit": "把下面代码中的 `{old}` 改名为 `{new}`，其余不变，输出完整代码。",
        "comments": ["统计所有订单中每种商品的数量。", "达到限额的订单免运费。", "按价格从高到低排列。"],
        "extract": "从这条记录中提取订单，输出 JSON。",
        "note": "订单 {order_id} 于周一下单：{item} {quantity} 件，共 {price} 元，寄往{city}。",
        "chats": [
            *("天空为什么是蓝色的？", "讲一个关于灯塔的故事。", "我该怎样准备面试？", "介绍一下唐朝。"),
            *("简单解释一下通货膨胀。", "什么样的人是好朋友？", "描写秋天的森林。", "我该学钢琴还是吉他？"),
        ],
    },
}
CODE = """def count_items(orders):
    # {}
    totals = dict()
    for order in orders:
        for line in order["lines"]:
            totals[line["item"]] = totals.get(line["item"], 0) + line["quantity"]
    return totals


def shipping_cost(order, limit=50):
    # {}
    price = sum(line["price"] * line["quantity"] for line in order["lines"])
    if price >= limit:
        return 0
    return 4.5 if order["country"] == "GB" else 12


def ranked(orders):
    # {}
    return sorted(orders, key=lambda order: -shipping_cost(order))
"""


def _object(**kinds):
    properties = {
        name: {"type": kind} | ({"maxLength": 40} if kind == "string" else {}) for name, kind in kinds.items()
    }
    return {"type": "object", "properties": properties, "required": list(kinds)}


TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": _object(order_id="string", **more)}}
    for name, more in (("track_order", {}), ("refund_order", {"reason": "string"}), ("send_order", {"city": "string"}))
]
ORDER = _object(order_id="string", item="string", quantity="integer", price="integer", city="string")


def order(words, rng):
    details = {"item": rng.choice(words["items"]), "quantity": rng.randint(1, 9), "price": rng.randint(5, 400)}
    return {"order_id": f"A-{rng.randint(1000, 9999)}", **details, "city": rng.choice(words["cities"])}


def user(text):
    return {"role": "user", "content": text}


def tools(words, model, seed, context=4096):
    """Ten turns, each with an enforced call, after a system message of `context` tokens."""
    rng, orders, messages = random.Random(seed), [], [{"role": "system", "content": words["role"]}]
    while len(model.tokenize(messages, tools=TOOLS)) < context:
        orders.append(order(words, rng))
        messages[0]["content"] += "\n" + json.dumps(orders[-1], ensure_ascii=False)
    for turn in range(10):
        chosen = rng.choice(orders) | {"city": rng.choice(words["cities"])}
        messages.append(user(words["asks"][turn % 3].format(**chosen)))
        options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 120}
        reply = yield messages, options
        messages += [reply.message, {"role": "tool", "content": json.dumps({"status": "done"})}]


def edit(words, model, seed):
    old, new = [("totals", "counts"), ("limit", "threshold"), ("price", "amount")][seed % 3]
    code = CODE.format(*words["comments"])
    yield [user(f"{words['edit'].format(old=old, new=new)}\n\n```python\n{code}```")], {"max_tokens": 220}


def extract(words, model, seed):
    rng = random.Random(seed)
    for _ in range(3):
        note = words["note"].format(**order(words, rng))
        yield [user(f"{words['extract']}\n\n{note}")], {"json_schema": ORDER, "max_tokens": 100}


def chat(words, model, seed):
    for number, question in enumerate(random.Random(seed).sample(words["chats"], 2)):
        yield [user(question)], {"max_tokens": 96, "temperature": 0.8 * number}
