"""Embed, rerank and answer through one port, with LlamaIndex. docs/clients.md starts the server.

Usage: python answer_from_files.py FOLDER QUESTION
"""

import sys

from llama_index.core import SimpleDirectoryReader, VectorStoreIndex
from llama_index.core.node_parser import SentenceSplitter
from llama_index.embeddings.ollama import OllamaEmbedding
from llama_index.llms.ollama import Ollama
from llama_index.postprocessor.jinaai_rerank import JinaRerank

URL = "http://127.0.0.1:8080"

folder, question = sys.argv[1:]
index = VectorStoreIndex.from_documents(
    SimpleDirectoryReader(folder).load_data(),
    transformations=[SentenceSplitter(chunk_size=200, chunk_overlap=20)],
    embed_model=OllamaEmbedding("vectors", base_url=URL),
)
engine = index.as_query_engine(
    similarity_top_k=10,
    node_postprocessors=[JinaRerank(top_n=2, model="ranker", base_url=f"{URL}/v1", api_key="unused")],
    llm=Ollama("chat", base_url=URL, temperature=0, request_timeout=120),
)
answer = engine.query(question)
print(answer)
for source in answer.source_nodes:
    print(f"{source.score:.3f}  {source.metadata['file_name']}")
