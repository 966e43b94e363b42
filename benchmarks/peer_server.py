"""A Stable-Baselines3 model behind FastAPI, as its users would write it. Started by waiting.py.

Like `rollyard serve`, it prints its address, and its handler runs without a thread pool.
"""

import socket
import sys
from typing import Any

import numpy as np
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from stable_baselines3 import PPO


class Question(BaseModel):
    observation: list[float]


def main() -> None:
    model, app = PPO.load(sys.argv[1], device="cpu"), FastAPI()

    @app.post("/act")
    async def act(question: Question) -> dict[str, Any]:
        action, _ = model.predict(np.array(question.observation), deterministic=True)
        return {"action": action.tolist()}

    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        print(f"http://127.0.0.1:{listening.getsockname()[1]}/act", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listening])


if __name__ == "__main__":
    main()
