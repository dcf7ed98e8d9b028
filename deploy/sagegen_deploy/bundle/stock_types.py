"""The model types that the stock image's own transformers has. A test compares them with that version."""

_NAMES = """
afmoe aimv2 aimv2_vision_model albert align altclip apertus arcee aria aria_text
audio-spectrogram-transformer audioflamingo3 audioflamingo3_encoder autoformer aya_vision bamba bark bart
beit bert bert-generation big_bird bigbird_pegasus biogpt bit bitnet blenderbot blenderbot-small blip blip-2
blip_2_qformer bloom blt bridgetower bros camembert canine chameleon chinese_clip chinese_clip_vision_model
chmv2 clap clip clip_text_model clip_vision_model clipseg clvp code_llama codegen cohere cohere2
cohere2_vision cohere_asr colmodernvbert colpali colqwen2 conditional_detr convbert convnext convnextv2
cpmant csm ctrl cvt cwm d_fine dab-detr dac data2vec-audio data2vec-text data2vec-vision dbrx deberta
deberta-v2 decision_transformer deepseek_v2 deepseek_v3 deepseek_vl deepseek_vl_hybrid deformable_detr deit
depth_anything depth_pro detr dia diffllama dinat dinov2 dinov2_with_registers dinov3_convnext dinov3_vit
distilbert doge donut-swin dots1 dpr dpt edgetam edgetam_video edgetam_vision_model efficientloftr
efficientnet electra emu3 encodec encoder-decoder eomt eomt_dinov3 ernie ernie4_5 ernie4_5_moe
ernie4_5_vl_moe esm eurobert evolla exaone4 exaone_moe falcon falcon_h1 falcon_mamba fast_vlm
fastspeech2_conformer fastspeech2_conformer_with_hifigan flaubert flava flex_olmo florence2 fnet focalnet
fsmt funnel fuyu gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_audio gemma3n_text gemma3n_vision gemma4
gemma4_audio gemma4_text gemma4_vision git glm glm4 glm46v glm4_moe glm4_moe_lite glm4v glm4v_moe
glm4v_moe_text glm4v_moe_vision glm4v_text glm4v_vision glm_image glm_image_text glm_image_vision
glm_image_vqmodel glm_moe_dsa glm_ocr glm_ocr_text glm_ocr_vision glmasr glmasr_encoder glpn got_ocr2
gpt-sw3 gpt2 gpt_bigcode gpt_neo gpt_neox gpt_neox_japanese gpt_oss gptj granite granite_speech granitemoe
granitemoehybrid granitemoeshared granitevision grounding-dino groupvit helium hgnet_v2 hiera higgs_audio_v2
higgs_audio_v2_tokenizer hubert hunyuan_v1_dense hunyuan_v1_moe ibert idefics idefics2 idefics3
idefics3_vision ijepa imagegpt informer instructblip instructblipvideo internvl internvl_vision jais2 jamba
janus jetmoe jina_embeddings_v3 kosmos-2 kosmos-2.5 kyutai_speech_to_text lasr_ctc lasr_encoder layoutlm
layoutlmv2 layoutlmv3 layoutxlm led levit lfm2 lfm2_moe lfm2_vl lightglue lighton_ocr lilt llama llama4
llama4_text llava llava_next llava_next_video llava_onevision longcat_flash longformer longt5 luke lw_detr
lw_detr_vit lxmert m2m_100 mamba mamba2 marian markuplm mask2former maskformer maskformer-swin mbart
megatron-bert metaclip_2 mgp-str mimi minimax minimax_m2 ministral ministral3 mistral mistral3 mistral4
mixtral mlcd mlcd_vision_model mllama mm-grounding-dino mobilebert mobilenet_v1 mobilenet_v2 mobilevit
mobilevitv2 modernbert modernbert-decoder modernvbert moonshine moonshine_streaming
moonshine_streaming_encoder moshi mpnet mpt mra mt5 musicflamingo musicflamingo_encoder musicgen
musicgen_melody mvp nanochat nemotron nemotron_h nllb-moe nomic_bert nougat nystromformer olmo olmo2 olmo3
olmo_hybrid olmoe omdet-turbo oneformer openai-gpt opt ovis2 owlv2 owlvit paddleocr_vl paligemma
parakeet_ctc parakeet_encoder patchtsmixer patchtst pe_audio pe_audio_encoder pe_audio_video
pe_audio_video_encoder pe_video pe_video_encoder pegasus pegasus_x perceiver perception_lm persimmon phi
phi3 phi4_multimodal phimoe pi0 pix2struct pixio pixtral plbart poolformer pop2piano pp_chart2table
pp_doclayout_v2 pp_doclayout_v3 pp_lcnet pp_lcnet_v3 pp_ocrv5_mobile_det pp_ocrv5_mobile_rec
pp_ocrv5_server_det pp_ocrv5_server_rec prompt_depth_anything prophetnet pvt pvt_v2 qwen2 qwen2_5_omni
qwen2_5_vl qwen2_5_vl_text qwen2_audio qwen2_audio_encoder qwen2_moe qwen2_vl qwen2_vl_text qwen3 qwen3_5
qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl qwen3_vl_moe
qwen3_vl_moe_text qwen3_vl_text rag recurrent_gemma reformer regnet rembert resnet roberta
roberta-prelayernorm roc_bert roformer rt_detr rt_detr_resnet rt_detr_v2 rwkv sam sam2 sam2_hiera_det_model
sam2_video sam2_vision_model sam3 sam3_tracker sam3_tracker_video sam3_video sam3_vision_model
sam3_vit_model sam_hq sam_hq_vision_model sam_vision_model seamless_m4t seamless_m4t_v2 seed_oss segformer
seggpt sew sew-d shieldgemma2 siglip siglip2 siglip2_vision_model siglip_vision_model slanext smollm3
smolvlm smolvlm_vision solar_open speech-encoder-decoder speech_to_text speecht5 splinter squeezebert
stablelm starcoder2 superglue superpoint swiftformer swin swin2sr swinv2 switch_transformers t5 t5gemma
t5gemma2 t5gemma2_encoder table-transformer tapas textnet time_series_transformer timesfm timesfm2_5
timesformer timm_backbone timm_wrapper trocr tvp udop umt5 unispeech unispeech-sat univnet upernet uvdoc
uvdoc_backbone vaultgemma vibevoice_acoustic_tokenizer vibevoice_acoustic_tokenizer_decoder
vibevoice_acoustic_tokenizer_encoder vibevoice_asr video_llama_3 video_llama_3_vision video_llava videomae
videomt vilt vipllava vision-encoder-decoder vision-text-dual-encoder visual_bert vit vit_mae vit_msn vitdet
vitmatte vitpose vitpose_backbone vits vivit vjepa2 voxtral voxtral_encoder voxtral_realtime
voxtral_realtime_encoder voxtral_realtime_text wav2vec2 wav2vec2-bert wav2vec2-conformer wavlm whisper xclip
xcodec xglm xlm xlm-roberta xlm-roberta-xl xlnet xlstm xmod yolos yoso youtu zamba zamba2 zoedepth
"""
STOCK_TYPES = frozenset(_NAMES.split())
