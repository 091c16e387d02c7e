"""The column names that data sets commonly use, in folded form."""

TEXTS = ("text", "sentence", "content", "document", "review", "tweet", "comment", "message", "utterance", "body")
TEXT_PAIRS = (
    ("sentence1", "sentence2"),
    ("#1 string", "#2 string"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
)
QUERIES = ("query", "question")  # beside a text, the first of a pair
SURE_LABELS = ("label", "labels", "gold_label")
LABELS = (*SURE_LABELS, "class", "category", "target", "sentiment", "intent", "quality", "is_duplicate", "score")
PROMPTS = ("prompt", "instruction", "question", "problem", "query", "input")
COMPLETIONS = ("completion", "output", "response", "answer", "solution")
CONTEXTS = ("input", "context")  # Alpaca's and Dolly's second part of an instruction
PROMPT_EXTRAS = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "history": ("history",),  # LLaMA-Factory's and ms-swift's earlier questions and answers
    "template_options": ("chat_template_kwargs",),
}
LOSS_MASKS = ("completion_mask", "assistant_masks")  # TRL's, with 1 for each token to learn
CONVERSATIONS = ("messages", "conversations", "conversation")
CHOSEN = ("chosen", "accepted", "preferred", "chosen_response", "response_chosen", "preferred_output", "response_j")
REJECTED = (
    *("rejected", "dispreferred", "rejected_response", "response_rejected", "non_preferred_output", "response_k"),
    *("rejected_messages", "rejected_answer", "rejected_output", "rejected_completion"),
)
WORDS = ("tokens", "words", "form", "token", "word")
TAGS = ("ner_tags", "ner_tag", "ner", "tags", "tag", "labels", "label", "upos", "pos_tags", "pos")
SOURCE_PAIRS = (
    *(("source", "target"), ("src", "tgt"), ("src", "trg"), ("inputs", "targets"), ("input", "target")),
    *(("source_text", "target_text"), ("input_text", "target_text"), ("article", "highlights")),
    *(("article", "abstract"), *((text, "summary") for text in ("document", "article", "dialogue", "text"))),
)
MEDIA = ("image", "images", "image_path", "audio", "audios", "audio_path", "video", "videos", "video_path")
METADATA = ("id", "idx", "index", "url", "source", "meta", "metadata", "timestamp", "date", "title", "split")

KNOWN = frozenset(
    (*TEXTS, *LABELS, *PROMPTS, *COMPLETIONS, *CONTEXTS, *CONVERSATIONS, "chosen", "anchor", "id", "idx", "input_ids")
) | frozenset(name for pair in TEXT_PAIRS for name in pair)
